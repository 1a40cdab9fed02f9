// Package tools has only tests, which run other people's programs in a guest: real jobs against mock mirrors, and
// CPython's own regression tests. `make test-tools` runs them.
package tools
