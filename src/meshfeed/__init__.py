"""meshfeed."""
