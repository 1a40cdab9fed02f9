//go:build !linux

package providertest

func hasCapabilities(string) bool { return false }
