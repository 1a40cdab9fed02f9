//go:build !unix

package state

// Here a directory inherits its access list, which is private in a user's profile.
func makePrivate(string) error { return nil }
