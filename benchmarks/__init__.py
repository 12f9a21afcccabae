"""What dp_patch costs beside stock DataParallel. Run it with `make bench`."""
