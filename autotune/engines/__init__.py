"""Start and stop a loader of one kind. Every private name of torch that autotune uses is in this package."""
