package firecracker

import (
	"context"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// fakeMonitor serves an API that accepts everything, unless intercept answers first. It lists the requests.
func fakeMonitor(
	t *testing.T, intercept func(w http.ResponseWriter, r *http.Request, request string),
) (_ api, requests func() []string) {
	socket := filepath.Join(testenv.TempDir(t), apiSocket)
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	var mu sync.Mutex
	var seen []string
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		request := r.Method + " " + r.URL.Path + " " + strings.TrimSpace(string(body))
		mu.Lock()
		seen = append(seen, request)
		mu.Unlock()
		if intercept == nil {
			w.WriteHeader(http.StatusNoContent)
		} else {
			intercept(w, r, request)
		}
	})}
	go server.Serve(listener) //nolint:errcheck // it is closed
	t.Cleanup(func() { server.Close() })
	return newAPI(t.Context(), socket), func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(seen)
	}
}

func TestARestoredMachineGetsThePresentThrottle(t *testing.T) {
	const load = `PUT /snapshot/load {"mem_backend":{"backend_path":"shown/memory/pages","backend_type":"File"},` +
		`"resume_vm":true,"snapshot_path":"shown/memory/machine"}`
	h := &host{Options: Options{DiskOpsPerSecond: 7}}
	m := &machine{hardware: hardware{Throttle: throttle{BytesPerSecond: 5}}}
	api, requests := fakeMonitor(t, nil)
	require.NoError(t, (&vm{host: h, machine: m}).restore(t.Context(), api, new(provider.Resume)))
	require.Len(t, requests(), 1+len(m.drives()))
	assert.Equal(t, []string{
		load,
		`PATCH /drives/changes {"drive_id":"changes",` +
			`"rate_limiter":{"bandwidth":{"refill_time":1000,"size":0},"ops":{"refill_time":1000,"size":7}}}`,
	}, requests()[:2])

	api, requests = fakeMonitor(t, nil)
	require.NoError(t, (&vm{host: h, machine: m}).restore(t.Context(), api, new(provider.Resume)))
	assert.Equal(t, []string{load}, requests(), "it has that one already")
}

func TestAGuestThatPlugsNothingIsGivenUp(t *testing.T) {
	api, _ := fakeMonitor(t, func(w http.ResponseWriter, r *http.Request, _ string) {
		if r.Method == http.MethodGet {
			_, _ = io.WriteString(w, `{"plugged_size_mib":2}`)
		} else {
			w.WriteHeader(http.StatusNoContent)
		}
	})
	assert.NoError(t, api.plug(t.Context(), 2, time.Millisecond))
	assert.ErrorContains(t, api.plug(t.Context(), 4, time.Millisecond), "plugged 2 MiB of memory, and not 4")
}

func TestARefusalHasTheMonitorsWords(t *testing.T) {
	api, _ := fakeMonitor(t, func(w http.ResponseWriter, _ *http.Request, _ string) {
		http.Error(w, "no such file"+strings.Repeat(".", 1<<20), http.StatusBadRequest)
	})
	err := new(vm).restore(t.Context(), api, new(provider.Resume))
	require.ErrorContains(t, err, "refused to load the snapshot: 400 Bad Request: no such file")
	assert.Less(t, len(err.Error()), 2*maxErrorBody)
}

func TestAMonitorThatHangsInASnapshotIsGivenUp(t *testing.T) {
	for _, step := range []string{"Paused", "/snapshot/create", "Resumed"} {
		ctx, cancel := context.WithCancel(t.Context())
		hung := make(chan struct{})
		api, _ := fakeMonitor(t, func(w http.ResponseWriter, r *http.Request, request string) {
			if strings.Contains(request, step) {
				close(hung)
				cancel()
			}
			select {
			case <-hung:
				<-r.Context().Done()
			default:
				w.WriteHeader(http.StatusNoContent)
			}
		})
		h := &host{Options: Options{BootTimeout: 50 * time.Millisecond}}
		assert.ErrorIs(t, h.whilePaused(ctx, api, time.Millisecond, func(error) {}), errNoAnswer, step)
		cancel()
	}
}

func TestAMachineOutlivesASnapshotThatIsCancelledOrFails(t *testing.T) {
	for _, status := range []int{http.StatusNoContent, http.StatusBadRequest} {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		api, requests := fakeMonitor(t, func(w http.ResponseWriter, r *http.Request, _ string) {
			if r.Method == http.MethodPut {
				w.WriteHeader(status)
			} else {
				w.WriteHeader(http.StatusNoContent)
			}
		})
		var results []bool
		h := &host{Options: Options{BootTimeout: time.Hour}}
		require.NoError(t, h.whilePaused(ctx, api, time.Hour, func(err error) { results = append(results, err == nil) }))
		assert.Equal(t, []bool{status == http.StatusNoContent}, results)
		assert.Equal(t, `PATCH /vm {"state":"Resumed"}`, requests()[2])
	}
}
