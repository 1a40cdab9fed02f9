// Package sshtest gives a test another machine: a real sshd in a network namespace of its own, behind a line that can
// be slow and can be cut. The machine has no other network.
package sshtest
