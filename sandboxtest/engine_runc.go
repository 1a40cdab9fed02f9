//go:build sandbox_runc

package sandboxtest

import (
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

func newProvider() provider.Provider { return runc.New(runc.Options{}) }
