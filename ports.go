package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sandbox/sandbox/provider"
)

func (b *box) Dial(ctx context.Context, port int) (net.Conn, error) {
	if port < 1 || port > 65535 {
		return nil, invalid("port", fmt.Errorf("%d is not between 1 and 65535", port))
	}
	if err := b.require(provider.Ports); err != nil {
		return nil, err
	}
	dialer, ok := b.instance.(provider.Dialer)
	if !ok {
		return nil, fmt.Errorf("%s declares ports but cannot dial: %w", b.info.Provider, errors.ErrUnsupported)
	}
	conn, err := dialer.Dial(ctx, port)
	if err != nil {
		return nil, fmt.Errorf("dial guest port %d: %w", port, b.explain(err))
	}
	return conn, nil
}

func (b *box) WaitForPort(ctx context.Context, port int) error {
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		conn, err := b.Dial(ctx, port)
		if err == nil {
			return conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("nothing listens on guest port %d: %w", port, ctx.Err())
		}
	}
}
