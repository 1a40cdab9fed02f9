package cloud_test

import (
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

func mockS3(t *testing.T, handler http.HandlerFunc) snapshot.Remote {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return cloud.Remote(openS3(t, server.Listener.Addr().String()))
}

func TestADroppedConnectionIsNotTheEndOfAListing(t *testing.T) {
	remote := mockS3(t, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("prefix") == "first-page" || r.FormValue("continuation-token") != "" {
			panic(http.ErrAbortHandler)
		}
		w.Header().Set("Connection", "close")
		fmt.Fprint(w, `<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken>
			<Contents><Key>a</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>`)
	})
	var both sync.WaitGroup // the SDK pauses between its attempts
	for _, prefix := range []string{"first-page", "second-page"} {
		both.Go(func() {
			_, err := remote.List(t.Context(), prefix)
			assert.ErrorContains(t, err, "EOF", prefix)
		})
	}
	both.Wait()
}

func TestAListingIsBounded(t *testing.T) {
	remote := mockS3(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `<ListBucketResult><Contents><Key>%01025d</Key><Size>1</Size>`+
			`<LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>`, 0)
	})
	_, err := remote.List(t.Context(), "")
	assert.ErrorIs(t, err, snapshot.ErrLimit)
}

func TestARefusalKeepsItsCause(t *testing.T) {
	status, code := http.StatusForbidden, "AccessDenied"
	remote := mockS3(t, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
	})
	assert.ErrorIs(t, remote.Put(t.Context(), "name", nil), fs.ErrPermission)

	status, code = http.StatusNotFound, "NoSuchBucket"
	store, err := snapshot.Open(t.TempDir(), snapshot.Options{})
	require.NoError(t, err)
	assert.ErrorContains(t, store.Pull(t.Context(), snapshot.ID(fmt.Sprintf("%040d", 0)), remote), code)
}
