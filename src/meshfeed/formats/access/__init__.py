"""Where bytes come from: disks, object stores, compression and the index cache."""
