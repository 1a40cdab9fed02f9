//go:build !sandbox_kubernetes

package exampletest

import (
	"testing"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/sandboxtest"
)

// newProvider returns Firecracker if the build tag picks it, and otherwise gVisor.
func newProvider(t *testing.T) provider.Provider {
	if tagged := sandboxtest.Provider(); tagged.Isolation() == sandbox.MicroVM {
		return tagged
	}
	return gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")})
}
