package kubernetes

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/proto/wire"
)

// testdata/v1 is what the first release wrote, and must never be regenerated.
func TestARecordOfTheFirstReleaseIsRead(t *testing.T) {
	text, err := os.ReadFile("testdata/v1/pod.json")
	require.NoError(t, err)
	n, err := parseRecord(text)
	require.NoError(t, err)
	assert.Equal(t, podRecord{
		Version: 1, Protocol: 1, Server: "https://cluster.test", Namespace: "sandboxes", Pod: "sandbox-x",
		OwnerTimeout: 5 * time.Minute, KeepMark: "/dummy/keep", Missed: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
	}, n)
}

func TestAPodOfALaterReleaseIsLeftAlone(t *testing.T) {
	for _, text := range []string{
		`{"version":2,"pod":{}}`, `{"version":1,"protocol":65535,"namespace":"sandboxes","pod":"sandbox-x"}`,
	} {
		f := newFake(t, Options{}, script{deletePod: {started}})
		require.NoError(t, os.WriteFile(recordPath(f.dirs), []byte(text), 0o600))
		err := f.Reclaim(t.Context(), f.dirs)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "upgrade")
		assert.Empty(t, f.requests(deletePod))
		assert.FileExists(t, recordPath(f.dirs))
	}
}

func TestAnAgentCannotKeepItsPodByClaimingALaterVersion(t *testing.T) {
	link := tether.New()
	defer link.Close()
	go mux.Serve(link, wire.Version+1, new(wire.Outbound).Handle) //nolint:errcheck // it ends with the link
	f := newFake(t, Options{},
		script{createPod: {started}, getPod: {started}, execInPod: {connectTo(t, link, nil)}, deletePod: {started}})
	require.NoError(t, f.start(t))
	require.NoError(t, os.WriteFile(filepath.Join(f.dirs.Work, "keep"), nil, 0o600))
	require.NoError(t, f.Reclaim(t.Context(), f.dirs))
	assert.Len(t, f.requests(deletePod), 1)
	_, err := f.Salvage(t.Context(), "x", f.dirs)
	assert.ErrorContains(t, err, fmt.Sprint("the agent speaks protocol ", wire.Version+1))
}

func TestAPodIsNotGivenUpByAnotherCluster(t *testing.T) {
	startIn := func(ownerTimeout time.Duration) *fake {
		own := newFake(t, Options{Patience: ownerTimeout}, script{createPod: {started}, deletePod: {started}})
		require.NoError(t, own.start(t))
		return own
	}
	other := newFake(t, Options{}, nil)

	own := startIn(time.Hour)
	for range 2 {
		assert.ErrorContains(t, other.Reclaim(t.Context(), own.dirs), "is in the cluster at "+own.api.config.Host)
	}
	require.NoError(t, own.Reclaim(t.Context(), own.dirs))
	assert.Len(t, own.requests(deletePod), 1)

	own = startIn(time.Hour)
	moved := newFake(t, Options{}, script{getPod: {started}, deletePod: {started}})
	require.NoError(t, moved.Reclaim(t.Context(), own.dirs))
	assert.Len(t, moved.requests(deletePod), 1)

	own = startIn(time.Nanosecond)
	assert.Error(t, other.Reclaim(t.Context(), own.dirs))
	assert.NoError(t, other.Reclaim(t.Context(), own.dirs), "by now the Pod has ended itself")
	assert.NoFileExists(t, recordPath(own.dirs))
}

func TestASweepListsBeforeItDeletes(t *testing.T) {
	var f *fake
	page := func(name, token string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			assert.Empty(t, f.requests(deletePod), "the token could expire meanwhile")
			assert.Equal(t, "app.kubernetes.io/managed-by=sandbox,app.kubernetes.io/name=sandbox,sandbox-format=1",
				r.FormValue("labelSelector"))
			ended := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.PodStatus{Phase: corev1.PodFailed}}
			answer(http.StatusOK, corev1.PodList{ListMeta: metav1.ListMeta{Continue: token}, Items: []corev1.Pod{ended}})(w, r)
		}
	}
	f = newFake(t, Options{}, script{
		listPods:  {page("a", "second"), page("b", "third"), refuse(http.StatusGone, metav1.StatusReasonExpired)},
		deletePod: {started},
	})
	f.api.sweep(time.Minute)
	require.Len(t, f.requests(listPods), 3)
	assert.Equal(t, "second", f.requests(listPods)[1].FormValue("continue"))
	assert.Len(t, f.requests(deletePod), 2)
}
