//go:build linux

package image

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestAnUploadThatCannotBeginFails(t *testing.T) {
	for location, want := range map[string]string{
		"/upload?signature=dummy":        "answered 500",
		"/upload/%25zz?signature=dummy":  errUploadAddress.Error(),
		"/upload/a%0Ab?signature=dummy":  errUploadAddress.Error(),
		"/upload/a%20b?signature=%25%0A": "answered 500",
	} {
		m, layout := startMock(t), imagetest.NewLayout(t)
		m.on("/", func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/token":
				w.WriteHeader(http.StatusInternalServerError)
			case r.Method == http.MethodPost:
				w.Header().Set("Location", location)
				w.WriteHeader(http.StatusAccepted)
			case r.Method == http.MethodPut: // as when a token expires between layers
				w.Header().Set("WWW-Authenticate", `Bearer realm="`+m.server.URL+`/token"`)
				w.WriteHeader(http.StatusUnauthorized)
			default:
				w.WriteHeader(http.StatusNotFound)
			}
		})
		cfg := provider.Config{
			Image: layout.Tag("local", layout.Add(saying(t, "pushed"))), Progress: func(provider.Progress) {},
			Dirs: provider.Dirs{Work: t.TempDir(), Cache: testenv.TempDir(t)},
		}
		_, _, err := Pin(t.Context(), cfg, m.server.Listener.Addr().String()+"/pushed")
		require.ErrorContains(t, err, want, location)
		assert.NotContains(t, err.Error(), "signature")
	}
}
