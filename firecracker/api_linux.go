package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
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

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	guestCID = 3
	redial   = 2 * time.Millisecond
	// longestStart ends the wait for a monitor that has gone.
	longestStart = time.Minute
	maxFault     = 4 << 10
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
type api struct {
	operations.ClientIface
	http *http.Client
}

func newAPI(ctx context.Context, socket string) api {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, longestStart)
		defer cancel()
		return persist(ctx, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) })
	}}
	plain := &http.Client{Transport: transport}
	runtime := openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, plain)
	runtime.Debug = false // or $DEBUG in the embedding program would turn it on
	return api{client.New(runtime, nil).Operations, plain}
}

// put is for what is newer than the SDK.
func (a api) put(ctx context.Context, path string, body map[string]any) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://"+client.DefaultHost+path, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNoContent {
		return nil
	}
	fault, _ := io.ReadAll(io.LimitReader(response.Body, maxFault)) // the status may have to do
	return errors.New(printable.Line(response.Status + ": " + string(fault)))
}

// limitConsole has the monitor drop what a guest prints too fast, since it is read outside the guest's cgroup.
func (a api) limitConsole(ctx context.Context) error {
	limiter := perSecond(consoleRate)
	limiter.OneTimeBurst = new(int64(consoleBurst))
	return refused("its console", a.put(ctx, "/serial", map[string]any{"rate_limiter": limiter}))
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
func (h *host) restore(ctx context.Context, api api, m *machine) error {
	err := api.put(ctx, "/snapshot/load", map[string]any{
		"snapshot_path": stateFile, "mem_backend": map[string]string{"backend_type": "File", "backend_path": memoryFile}, "resume_vm": true,
	})
	if err != nil || m.Throttle == h.throttle() {
		return refused("its snapshot", err)
	}
	m.Throttle = h.throttle()
	for _, drive := range m.drives() {
		_, err := api.PatchGuestDriveByID(operations.NewPatchGuestDriveByIDParamsWithContext(ctx).
			WithDriveID(*drive.DriveID).WithBody(&models.PartialDrive{DriveID: drive.DriveID, RateLimiter: drive.RateLimiter}))
		if err != nil {
			return refused("a disk's speed", err)
		}
	}
	return nil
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
	m.Throttle = h.throttle()
	for _, drive := range m.drives() {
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

func (h *host) throttle() throttle {
	return throttle{BytesPerSecond: max(0, h.DiskBytesPerSecond), OpsPerSecond: max(0, h.DiskOpsPerSecond)}
}

// perSecond takes zero for no limit, as the monitor does.
func perSecond(n int64) *models.TokenBucket {
	return &models.TokenBucket{Size: &n, RefillTime: new(time.Second.Milliseconds())}
}

// drives are in the order that the guest expects.
func (m *machine) drives() []*models.Drive {
	drive := func(file string, readOnly bool) *models.Drive {
		return &models.Drive{
			DriveID: &file, PathOnHost: &file, IsReadOnly: &readOnly, IsRootDevice: new(false),
			RateLimiter: &models.RateLimiter{Bandwidth: perSecond(m.Throttle.BytesPerSecond), Ops: perSecond(m.Throttle.OpsPerSecond)},
		}
	}
	changes := drive(changesFile, false)
	changes.CacheType = new(models.DriveCacheTypeWriteback) // by default the monitor ignores a guest's syncs
	drives := []*models.Drive{changes}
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
		_, err = fmt.Fprintf(conn, "CONNECT %d\n", bootconfig.Port)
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
