"""Formats that Arrow reads: Parquet, Arrow IPC and Hugging Face's layouts."""
