// Package release has only tests, which use the module as a newcomer does: from outside
// the checkout. `make test-release` runs them.
package release
