package workspace

// SetCheckpoint has f called after each step of an Apply, or of the undoing of one.
func SetCheckpoint(f func()) { checkpoint = f }
