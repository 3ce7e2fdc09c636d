"""Where bytes come from: paths, disks, object stores, compression and the index cache."""
