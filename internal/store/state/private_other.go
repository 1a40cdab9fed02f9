//go:build !unix

package state

// makePrivate does nothing. On this system a directory inherits its access list, which is private in a user's profile.
func makePrivate(string) error { return nil }
