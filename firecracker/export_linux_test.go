package firecracker

import (
	"context"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/pager"
	"github.com/sandbox/sandbox/provider"
)

// ReadConfig asks the monitor in a jail how its machine is configured.
func ReadConfig(t *testing.T, jail string) string {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(jail, apiSocket))
		},
	}}
	response, err := client.Get("http://localhost/vm/config")
	require.NoError(t, err)
	defer response.Body.Close()
	config, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return string(config)
}

// A Spy is the provider, which remembers the last machine that it started.
type Spy struct {
	*engine
	last atomic.Pointer[vm]
}

func NewSpy() *Spy { return &Spy{engine: &engine{hosts: map[string]*host{}}} }

func (s *Spy) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	instance, err := s.engine.Start(ctx, cfg)
	if v, ok := instance.(*vm); ok {
		s.last.Store(v)
	}
	return instance, err
}

// Pager returns that of the last machine, or nil.
func (s *Spy) Pager() *pager.Pager { return s.last.Load().pager }
