//go:build sandbox_kubernetes

package exampletest

import (
	"testing"

	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
)

func engine(t *testing.T) provider.Provider {
	return kubernetes.New(clustertest.UnderRunsc(clustertest.Options(t)))
}
