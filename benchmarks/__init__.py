"""What dp_patch costs beside stock DataParallel. README.md lists the commands."""
