// Package examples shows, in its directories, how little it takes to give another framework a sandbox's tools.
package examples
