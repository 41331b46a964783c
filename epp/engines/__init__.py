"""What each inference engine calls its metrics, and how a page of them is read. It does no I/O."""
