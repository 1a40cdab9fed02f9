//go:build sandbox_kubernetes

package kubernetes_test

import (
	"testing"

	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider/providertest"
)

func conform(t *testing.T, opts kubernetes.Options) {
	engine := kubernetes.New(opts)
	providertest.Run(t, providertest.Config{
		Provider: engine, Features: testenv.RequiredFeatures[engine.Name()],
		Persistence: testenv.RequiredPersistence[engine.Name()],
		Observer:    "agent", Full: testenv.Full(),
		Kill: func(t *testing.T, id string) { clustertest.Kubectl(t, "", "delete", "pod", "sandbox-"+id) },
	})
}

func TestConformance(t *testing.T) { conform(t, clustertest.Options(t)) }

func TestConformanceUnderRunsc(t *testing.T) {
	conform(t, clustertest.UnderRunsc(clustertest.Options(t)))
}
