// Package docs has only tests, which check that the manual agrees with the code.
package docs
