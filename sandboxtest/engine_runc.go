//go:build sandbox_runc

package sandboxtest

import (
	"github.com/sandbox/sandbox/runc"
	"github.com/sandbox/sandbox/provider"
)

func newProvider() provider.Provider { return runc.New(runc.Options{}) }
