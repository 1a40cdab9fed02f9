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

// egressModule is the host module that package wasmhttp calls; docs/egress.md describes it. Its interface is
// compiled into users' programs, and so is frozen: the functions, their signatures and their meanings never change.
// A change needs a module with a new name.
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

// ReportRefusals implements [provider.RefusalReporter].
func (i *instance) ReportRefusals(ctx context.Context, report func(provider.Destination)) error {
	refuse := func(_ context.Context, to provider.Destination, _ func() (net.Conn, error)) error {
		report(to)
		return nil
	}
	return i.OpenEgress(ctx, provider.Gateway{Serve: refuse})
}

// connections holds the open connections of one command, by handle. A command has one thread, so there is no lock.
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

// connectionsOf returns the calling command's connections, or ends the command if it has been killed.
func connectionsOf(ctx context.Context) *connections {
	stopIfKilled(ctx)
	return ctx.Value(connectionsKey{}).(*connections)
}

// connect is the host function that opens a connection through the gateway. It returns a handle, or failed.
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
		// The gateway reports its own errors, and Serve ends with the command.
		_ = gateway.Serve(ctx, to, func() (net.Conn, error) {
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

// transfer makes the host function for read or write, which returns a count of bytes, or failed.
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

// disconnect is the host function that closes a handle.
func disconnect(ctx context.Context, handle int32) {
	c := connectionsOf(ctx)
	if conn := c.open[handle]; conn != nil {
		conn.Close()
		delete(c.open, handle)
	}
}
