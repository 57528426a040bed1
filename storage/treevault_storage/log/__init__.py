"""The log: the files that say what a repository holds, and keeping the catalog in step."""
