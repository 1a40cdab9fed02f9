package tether

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A fragile connection drops after so many bytes, in the middle of whatever is being written.
type fragile struct {
	net.Conn
	left int
}

func (f *fragile) Write(p []byte) (int, error) {
	n, err := f.Conn.Write(p[:min(len(p), f.left)])
	f.left -= n
	if f.left == 0 {
		f.Close()
		return n, net.ErrClosed
	}
	return n, err
}

// join connects two streams until the test ends, or hangUp is called.
func join(t *testing.T, dialling, answering *Stream) (hangUp func()) {
	near, far := net.Pipe()
	var ends sync.WaitGroup
	ends.Go(func() { _ = dialling.Dial(near) })
	ends.Go(func() { _ = answering.Answer(far) })
	hangUp = func() {
		near.Close()
		ends.Wait()
	}
	t.Cleanup(hangUp)
	return hangUp
}

func expect(t *testing.T, from io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(from, got)
	require.NoError(t, err)
	assert.Equal(t, want, string(got))
}

func TestEveryByteComesOnceWhereverItDrops(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	sent := make([]byte, 3*window+12345)
	_, _ = source.Read(sent)
	random, host, link := rand.New(source), New(), New()
	join(t, host, link)
	_, _ = host.Write([]byte("!"))
	expect(t, link, "!")

	go func() {
		_, _ = io.Copy(link, link)
		link.End()
	}()
	go func() {
		_, _ = host.Write(sent)
		host.End()
	}()
	var echo []byte
	done := make(chan struct{})
	go func() {
		defer close(done)
		echo, _ = io.ReadAll(host)
	}()
	drops := 0
	for ; !host.HasEnded(); drops++ {
		near, far := net.Pipe()
		answering := &fragile{far, 1 + random.IntN(1<<random.IntN(19))}
		go link.Answer(answering) //nolint:errcheck // it is dropped
		hangUp := time.AfterFunc(100*time.Millisecond, func() { near.Close() })
		require.NotErrorIs(t, host.Dial(&fragile{near, 1 + random.IntN(1<<(10+random.IntN(9)))}), ErrProtocol)
		hangUp.Stop()
	}
	<-done
	assert.True(t, bytes.Equal(sent, echo))
	assert.Greater(t, drops, 50)
}

func TestANewOwnerStartsAfresh(t *testing.T) {
	link, first, second := New(), New(), New()
	join(t, first, link)
	_, _ = first.Write([]byte("old, and unread"))
	expect(t, link, "old")
	_, _ = link.Write([]byte("stale"))

	join(t, second, link)
	require.Eventually(t, func() (isNew bool) {
		link.update(func() { isNew = link.id == second.id })
		return isNew
	}, time.Minute, time.Millisecond)
	_, _ = second.Write([]byte("new"))
	expect(t, link, "new")
	_, _ = link.Write([]byte("fresh"))
	expect(t, second, "fresh")
}

func TestOnlyADeadConnectionIsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, link := New(), New()
		hangUp := join(t, host, link)
		time.Sleep(time.Hour)
		assert.LessOrEqual(t, max(host.Silence(), link.Silence()), heartbeat)
		hangUp()

		near, _ := net.Pipe()
		began := time.Now()
		assert.Error(t, host.Dial(near))
		assert.Equal(t, maxSilence, time.Since(began))
		assert.GreaterOrEqual(t, link.Silence(), maxSilence)
	})
}

func TestAHostileEndIsRefused(t *testing.T) {
	full := make([]byte, maxFrame)
	var flood []any
	for range window/maxFrame + 1 {
		flood = append(flood, header{kindData, maxFrame}, full)
	}
	for name, c := range map[string]struct {
		change func(*hello)
		frames []any
	}{
		"no greeting":       {change: func(h *hello) { h.Magic[0]++ }},
		"a later version":   {change: func(h *hello) { h.Version++ }},
		"no version":        {change: func(h *hello) { h.Version = 0 }},
		"another session":   {change: func(h *hello) { h.Session[0]++ }},
		"more than we sent": {change: func(h *hello) { h.Received = 1 }},
		"a huge frame":      {frames: []any{header{kindData, 1 << 62}}},
		"an unknown frame":  {frames: []any{header{9, 0}}},
		"an early read":     {frames: []any{header{kindRead, 1}}},
		"data past the end": {frames: []any{header{kindEnd, 0}, header{kindData, 1}, byte(0)}},
		"past the window":   {frames: flood},
	} {
		near, far := net.Pipe()
		go func() {
			var h hello
			_ = binary.Read(far, binary.BigEndian, &h)
			go io.Copy(io.Discard, far) //nolint:errcheck // it ends with the connection
			if c.change != nil {
				c.change(&h)
			}
			for _, part := range append([]any{h}, c.frames...) {
				_ = binary.Write(far, binary.BigEndian, part)
			}
		}()
		assert.ErrorIs(t, New().Dial(near), ErrProtocol, name)
	}
}
