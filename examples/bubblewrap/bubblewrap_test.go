//go:build linux && sandbox_release

package bubblewrap

import (
	"testing"

	"github.com/sandbox/sandbox/provider/providertest"
)

// `make test-release` runs this from a module of its own.
func TestConformance(t *testing.T) {
	providertest.Run(t, providertest.Config{Provider: Provider{}, Observer: "agent"})
}
