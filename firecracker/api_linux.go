package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"

	"github.com/sandbox/sandbox/internal/vmboot"
)

const (
	guestCID = 3
	redial   = 2 * time.Millisecond
	// longestStart ends the wait for a monitor that has gone.
	longestStart = time.Minute
)

// persist repeats an attempt until it succeeds or ctx ends.
func persist(ctx context.Context, attempt func() (net.Conn, error)) (net.Conn, error) {
	for pause := redial; ; pause = min(pause+pause/8, 50*redial) {
		conn, err := attempt()
		if err == nil {
			return conn, nil
		}
		select {
		case <-ctx.Done():
			return nil, errors.Join(ctx.Err(), err)
		case <-time.After(pause):
		}
	}
}

// An api is a monitor's, which may still be starting.
type api struct{ operations.ClientIface }

func newAPI(ctx context.Context, socket string) api {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, longestStart)
		defer cancel()
		return persist(ctx, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) })
	}}
	runtime := openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, &http.Client{Transport: transport})
	runtime.Debug = false // or $DEBUG in the embedding program would turn it on
	return api{client.New(runtime, nil).Operations}
}

func (a api) setState(ctx context.Context, state string) error {
	_, err := a.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return refused("a change of state", err)
}

func (a api) snapshot(ctx context.Context) error {
	_, err := a.CreateSnapshot(operations.NewCreateSnapshotParamsWithContext(ctx).
		WithBody(&models.SnapshotCreateParams{SnapshotPath: new(stateFile), MemFilePath: new(memoryFile)}))
	return refused("a snapshot", err)
}

// restore maps the memory from its file, privately.
func (a api) restore(ctx context.Context) error {
	_, err := a.LoadSnapshot(operations.NewLoadSnapshotParamsWithContext(ctx).
		WithBody(&models.SnapshotLoadParams{SnapshotPath: new(stateFile), MemFilePath: new(memoryFile), ResumeVM: true}))
	return refused("its snapshot", err)
}

// configure describes the machine, and boots it.
func (h *host) configure(ctx context.Context, api api, m *machine) error {
	_, err := api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).
		WithBody(&models.MachineConfiguration{VcpuCount: &m.VCPUs, MemSizeMib: &m.MemoryMiB}))
	if err != nil {
		return refused("its size", err)
	}
	_, err = api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).
		WithBody(&models.BootSource{KernelImagePath: new(kernelFile), InitrdPath: initramfsFile, BootArgs: m.commandLine()}))
	if err != nil {
		return refused("its kernel", err)
	}
	for _, drive := range h.drives(m) {
		_, err := api.PutGuestDriveByID(operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(*drive.DriveID).WithBody(drive))
		if err != nil {
			return refused("a disk", err)
		}
	}
	_, err = api.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).
		WithBody(&models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(vsockSocket)}))
	if err != nil {
		return refused("its vsock", err)
	}
	if err := api.addBalloon(ctx); err != nil {
		return err
	}
	_, err = api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).
		WithInfo(&models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}))
	return refused("its start", err)
}

func refused(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the machine was refused %s: %w", what, err)
}

// drives are in the order that the guest expects.
func (h *host) drives(m *machine) []*models.Drive {
	perSecond := func(n int64) *models.TokenBucket {
		if n <= 0 {
			return nil
		}
		return &models.TokenBucket{Size: &n, RefillTime: new(time.Second.Milliseconds())}
	}
	drive := func(file string, readOnly bool) *models.Drive {
		return &models.Drive{
			DriveID: &file, PathOnHost: &file, IsReadOnly: &readOnly, IsRootDevice: new(false),
			RateLimiter: &models.RateLimiter{Bandwidth: perSecond(h.DiskBytesPerSecond), Ops: perSecond(h.DiskOpsPerSecond)},
		}
	}
	drives := []*models.Drive{drive(changesFile, false)}
	for i := range m.layers {
		drives = append(drives, drive(layerFile(i), true))
	}
	for n := range m.slots() {
		slot := drive(emptyFile, true)
		slot.DriveID = new(slotID(n + 1))
		drives = append(drives, slot)
	}
	return drives
}

func slotID(n int) string { return "mount" + strconv.Itoa(n) }

// dialAgent waits for the guest to listen. The SDK's dialer cannot be cancelled
// while it waits for an answer, and that takes as long as the boot.
func dialAgent(ctx context.Context, socket string) (net.Conn, error) {
	return persist(ctx, func() (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
		if err != nil {
			return nil, err
		}
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		_, err = fmt.Fprintf(conn, "CONNECT %d\n", vmboot.Port)
		// The answer is "OK", a port and a newline; a refusal is the end of the stream.
		for next := []byte{0}; err == nil && next[0] != '\n'; {
			_, err = io.ReadFull(conn, next)
		}
		if err != nil {
			conn.Close()
			return nil, err
		}
		return conn, nil
	})
}
