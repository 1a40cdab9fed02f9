//go:build !unix

package e2b

// makePrivate does nothing here. A directory inherits its access list, which is private in a user's profile.
func makePrivate(string) error { return nil }
