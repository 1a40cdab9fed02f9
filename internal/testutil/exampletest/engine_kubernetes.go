//go:build sandbox_kubernetes

package exampletest

import (
	"testing"

	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
)

// newProvider returns a provider that runs Pods under gVisor in the test cluster.
func newProvider(t *testing.T) provider.Provider {
	return kubernetes.New(clustertest.UnderRunsc(clustertest.Options(t)))
}
