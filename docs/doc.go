// Package docs has only tests, which hold the manual to the code.
package docs
