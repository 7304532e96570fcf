"""From records to the next request and the verdict. A runner is known here only as a protocol."""
