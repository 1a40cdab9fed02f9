// Package soak holds the long tests of load and crashes, which `make soak` runs.
package soak
