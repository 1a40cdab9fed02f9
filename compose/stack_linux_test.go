package compose_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

// The shop has a web application, PostgreSQL and Redis. This machine's programs stand in for their images.
func TestAStackIsForkedWithItsMemory(t *testing.T) {
	project, err := compose.Load(t.Context(), compose.Options{Files: []string{"testdata/shop/compose.yaml"}})
	require.NoError(t, err)
	for i := range project.Services {
		project.Services[i].Image = "host"
	}
	for _, engine := range []provider.Provider{
		runc.New(runc.Options{}), gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")}),
	} {
		t.Run(engine.Name(), func(t *testing.T) {
			cfg := exampletest.Config(t)
			cfg.Providers = []provider.Provider{engine}
			cfg.Budget.Overcommit = 20
			m, err := sandbox.Open(t.Context(), cfg)
			require.NoError(t, err)
			defer m.Close()
			spec, err := project.Group(t.Context(), m, compose.GroupOptions{Name: "shop", Base: sandbox.Spec{Isolation: engine.Isolation()}})
			require.NoError(t, err)
			shop, err := m.StartGroup(t.Context(), spec)
			require.NoError(t, err)
			ask := func(g *sandbox.Group, method, path string) string {
				result, err := g.Member("web").Exec(t.Context(), sandbox.Cmd{Args: []string{"curl", "-fsSX", method, "localhost:8000" + path}})
				require.NoError(t, err)
				require.Zero(t, result.ExitCode, "%s", result.Stderr)
				return string(result.Stdout)
			}
			ask(shop, "POST", "/tea")
			ask(shop, "POST", "/half?open")

			forks, err := shop.Fork(t.Context(), 4, sandbox.ForkOptions{Memory: true})
			require.NoError(t, err)
			for i, fork := range forks {
				ask(fork, "POST", fmt.Sprint("/", i))
			}
			for i, fork := range forks {
				assert.Equal(t, fmt.Sprintf("%d %[1]d tea tea; 2 cached; 1 open", i), ask(fork, "GET", "/"))
				require.NoError(t, fork.Close())
			}
			assert.Equal(t, "tea tea; 1 cached; 1 open", ask(shop, "GET", "/"))

			require.NoError(t, shop.Close())
			shop, err = m.StartGroup(t.Context(), spec)
			require.NoError(t, err)
			assert.Equal(t, "tea tea;  cached; 0 open", ask(shop, "GET", "/"), "only the files were to last")
			require.NoError(t, shop.Close())
		})
	}
}
