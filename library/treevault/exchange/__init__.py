"""Other tools' files and folders, in and out."""
