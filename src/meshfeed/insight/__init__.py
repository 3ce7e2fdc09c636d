"""What the commands find out about files and pipelines. Each returns plain data, which `cli` displays."""
