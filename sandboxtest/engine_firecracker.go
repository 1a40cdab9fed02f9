//go:build sandbox_firecracker

package sandboxtest

import (
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/provider"
)

func newProvider() provider.Provider { return firecracker.New(firecracker.Options{}) }
