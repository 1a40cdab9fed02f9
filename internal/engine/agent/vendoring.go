//go:build tools

package agent

// This makes `go mod vendor` keep the source that Locate builds.
import _ "github.com/sandbox/sandbox/cmd/sandbox-agent"
