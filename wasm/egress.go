package wasm

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"

	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/provider"
)

// The host module that package wasmhttp calls; docs/egress.md describes it.
// It is compiled into users' programs, and so is frozen: its functions, their
// signatures and their meanings never change. A change takes a module of a new name.
const (
	egressModule = "sandbox_egress"
	failed       = -1
	maxHostName  = 1024
	maxOpenConns = 256
)

func (i *instance) OpenEgress(_ context.Context, gateway provider.Gateway) error {
	i.gateway.Store(&gateway)
	return nil
}

// connections are those of one command, which has one thread.
type connections struct {
	instance *instance
	open     map[int32]net.Conn
	last     int32
}

type connectionsKey struct{}

func installEgress(ctx context.Context, runtime wazero.Runtime) error {
	_, err := runtime.NewHostModuleBuilder(egressModule).
		NewFunctionBuilder().WithFunc(connect).Export("connect").
		NewFunctionBuilder().WithFunc(transfer(net.Conn.Read)).Export("read").
		NewFunctionBuilder().WithFunc(transfer(net.Conn.Write)).Export("write").
		NewFunctionBuilder().WithFunc(disconnect).Export("close").
		Instantiate(ctx)
	return err
}

func connectionsOf(ctx context.Context) *connections {
	stopIfKilled(ctx)
	return ctx.Value(connectionsKey{}).(*connections)
}

func connect(ctx context.Context, module api.Module, name, nameSize, port, addTLS uint32) int32 {
	c := connectionsOf(ctx)
	gateway := c.instance.gateway.Load()
	host, ok := module.Memory().Read(name, nameSize)
	if gateway == nil || !ok || nameSize > maxHostName || len(c.open) == maxOpenConns || c.last < 0 {
		return failed
	}
	to := provider.Destination{Host: string(host), Port: int(port), AddTLS: addTLS != 0}
	ours, theirs := relay.Pipe()
	accepted := make(chan bool, 2)
	go func() {
		_ = gateway.Serve(ctx, to, func() (net.Conn, error) { // it reports for itself, and ends with the command
			accepted <- true
			return theirs, nil
		})
		accepted <- false
	}()
	if !<-accepted {
		return failed
	}
	c.last++
	c.open[c.last] = ours
	return c.last
}

func transfer(move func(net.Conn, []byte) (int, error)) func(context.Context, api.Module, int32, uint32, uint32) int32 {
	return func(ctx context.Context, module api.Module, handle int32, buffer, size uint32) int32 {
		conn := connectionsOf(ctx).open[handle]
		data, ok := module.Memory().Read(buffer, min(size, 1<<30))
		if conn == nil || !ok {
			return failed
		}
		n, err := move(conn, data)
		if n == 0 && err != nil && !errors.Is(err, io.EOF) {
			return failed
		}
		return int32(n)
	}
}

func disconnect(ctx context.Context, handle int32) {
	c := connectionsOf(ctx)
	if conn := c.open[handle]; conn != nil {
		conn.Close()
		delete(c.open, handle)
	}
}
