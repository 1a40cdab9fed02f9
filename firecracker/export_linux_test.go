package firecracker

import (
	"context"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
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
