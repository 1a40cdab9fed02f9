package kubernetes

import (
	"io"
	"io/fs"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/proto/tether"
)

func TestALinkOutlastsAServerThatForbidsItForAWhile(t *testing.T) {
	far, conns := tether.New(), make(chan io.Closer, 1)
	defer far.Close()
	connect := connectTo(t, far, conns)
	f := newFake(t, Options{}, script{execInPod: {connect, forbidden, forbidden, connect}, getPod: {forbidden}})
	l := f.api.openLink("sandbox-x", time.Hour)
	go io.Copy(far, far) //nolint:errcheck // it ends with the test
	echo := func() {
		_, err := l.Write([]byte("!"))
		require.NoError(t, err)
		_, err = l.Read(make([]byte, 1))
		require.NoError(t, err)
	}
	echo()
	require.NoError(t, (<-conns).Close())
	echo()
	assert.NoError(t, l.stop(true))
	assert.Len(t, f.requests(execInPod), 4)
}

func TestALinkThatWasNeverAllowedSaysSo(t *testing.T) {
	l := newFake(t, Options{}, script{execInPod: {forbidden}, getPod: {started}}).api.openLink("sandbox-x", time.Hour)
	<-l.done
	assert.ErrorIs(t, l.stop(true), fs.ErrPermission)
}
