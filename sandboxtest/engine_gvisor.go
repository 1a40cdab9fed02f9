//go:build sandbox_gvisor

package sandboxtest

import (
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/provider"
)

func newProvider() provider.Provider { return gvisor.New(gvisor.Options{}) }
