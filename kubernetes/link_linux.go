package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/tether"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// timeToReport is how long a kubelet may take to say why a Pod ended.
	timeToReport = 30 * time.Second
	timeToEnd    = 5 * time.Second
	maxRetry     = 5 * time.Second
)

// A link is the stream to a Pod's agent, over one exec after another.
type link struct {
	*tether.Stream
	cluster *cluster
	pod     string

	hangUp context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed, if the link failed by itself
}

func (c *cluster) openLink(name string, patience time.Duration) *link {
	ctx, hangUp := context.WithCancel(context.Background())
	l := &link{Stream: tether.New(), cluster: c, pod: name, hangUp: hangUp, done: make(chan struct{})}
	go func() {
		defer close(l.done)
		if l.err = l.keepUp(ctx, patience); l.err != nil {
			l.Close()
		}
	}()
	return l
}

func (l *link) keepUp(ctx context.Context, patience time.Duration) error {
	for {
		err := l.carry(ctx)
		if ctx.Err() != nil || l.HasEnded() {
			return nil //nolint:nilerr // it was ended on purpose
		}
		if errors.Is(err, tether.ErrProtocol) {
			return fmt.Errorf("the link of its Pod: %w; build the agent's image from this version of the module", err)
		}
		if cause := l.lookForEnd(ctx); cause != nil {
			return cause
		}
		switch silence := l.Silence(); {
		case apierrors.IsForbidden(err) && !l.HasConnected(): // later, it may be an API server that has yet to read its roles
			return err
		case silence > patience:
			return fmt.Errorf("its Pod could not be reached for %v: %w", patience, err)
		case !wake.After(ctx, 50*time.Millisecond+rand.N(min(silence/4, maxRetry)+1)): // or all of a host's would come back at once
			return nil
		}
	}
}

// carry returns when one exec has ended.
func (l *link) carry(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	ours, theirs := net.Pipe()
	defer context.AfterFunc(ctx, func() { ours.Close() })()
	ended := make(chan error, 1)
	go func() {
		ended <- l.cluster.exec(ctx, l.pod, podconfig.ConnectCommand(), theirs)
		theirs.Close()
	}()
	err := l.Dial(ours)
	cancel()
	select {
	case failure := <-ended:
		if failure != nil && !errors.Is(failure, context.Canceled) && !errors.Is(err, tether.ErrProtocol) {
			return failure
		}
	default: // client-go does not give up every step of a handshake
	}
	return err
}

func (l *link) lookForEnd(ctx context.Context) error {
	switch p, err := l.cluster.get(ctx, l.pod); {
	case apierrors.IsNotFound(err):
		return errDeleted
	case err == nil:
		return whyEnded(p)
	}
	return nil
}

// stop ends the guest, unless its files are to be fetched first. If it had ended already, stop says why.
func (l *link) stop(keepsFiles bool) error {
	hadEnded := l.HasEnded()
	if !hadEnded && !keepsFiles {
		l.End()
		select {
		case <-l.Ended():
		case <-l.done:
		case <-time.After(timeToEnd): // the Pod's deletion will see to it
		}
	}
	l.hangUp()
	<-l.done
	ctx, cancel := context.WithTimeout(context.Background(), timeToReport)
	defer cancel()
	for hadEnded {
		if cause := l.lookForEnd(ctx); cause != nil || !wake.After(ctx, 200*time.Millisecond) {
			return cause
		}
	}
	return l.err
}
