// Package templates has the Dockerfile of the two templates that E2B's SDKs ask for.
package templates

import "embed"

// Files are the Dockerfile and its context. Its stages are "base", "interpreter" and "libraries", each on top of the
// last.
//
//go:embed Dockerfile provision
var Files embed.FS
