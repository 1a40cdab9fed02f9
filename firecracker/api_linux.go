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

	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

const (
	guestCID = 3
	// The delay between attempts to connect grows from firstRedialDelay to maxRedialDelay.
	firstRedialDelay = 2 * time.Millisecond
	maxRedialDelay   = 100 * time.Millisecond
	// apiDialTimeout ends the wait for the socket of a monitor that has exited.
	apiDialTimeout = time.Minute
	// maxErrorBody is how many bytes of the monitor's error message, or of another answer, are read.
	maxErrorBody = 4 << 10
)

// dialUntilDone calls dial until that succeeds or ctx ends.
func dialUntilDone(ctx context.Context, dial func() (net.Conn, error)) (net.Conn, error) {
	for delay := firstRedialDelay; ; delay = min(delay+delay/8, maxRedialDelay) {
		conn, err := dial()
		if err == nil {
			return conn, nil
		}
		select {
		case <-ctx.Done():
			return nil, errors.Join(ctx.Err(), err)
		case <-time.After(delay):
		}
	}
}

// An api is a client of one monitor's HTTP API.
type api struct {
	operations.ClientIface
	http *http.Client
}

// newAPI returns a client for the monitor at socket. The monitor may still be starting, so each request waits for the
// socket, until ctx ends.
func newAPI(ctx context.Context, socket string) api {
	dial := func(context.Context, string, string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, apiDialTimeout)
		defer cancel()
		return dialUntilDone(ctx, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) })
	}
	httpClient := &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	runtime := openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, httpClient)
	runtime.Debug = false // $DEBUG in the embedding program would otherwise turn this on
	return api{client.New(runtime, nil).Operations, httpClient}
}

// put makes a PUT request by hand, for the parts of the API that are newer than the SDK.
func (a api) put(ctx context.Context, path string, body map[string]any) error {
	return a.call(ctx, http.MethodPut, path, body, nil)
}

// call makes a request by hand. It sends body and decodes the answer into result, unless those are nil.
func (a api) call(ctx context.Context, method, path string, body map[string]any, result any) (err error) {
	var text []byte
	if body != nil {
		if text, err = json.Marshal(body); err != nil {
			return err
		}
	}
	url := "http://" + client.DefaultHost + path
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(text))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if result == nil && response.StatusCode == http.StatusNoContent {
		return nil
	}
	if result != nil && response.StatusCode == http.StatusOK {
		return json.NewDecoder(io.LimitReader(response.Body, maxErrorBody)).Decode(result)
	}
	fault, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorBody)) // without a body, the status is enough
	return errors.New(printable.Line(response.Status + ": " + string(fault)))
}

// limitConsole has the monitor drop what a guest prints too fast, since the host process reads the console, outside
// the guest's cgroup.
func (a api) limitConsole(ctx context.Context) error {
	limiter := perSecond(consoleRate)
	limiter.OneTimeBurst = new(int64(consoleBurst))
	return wrapRefusal("the console's limit", a.put(ctx, "/serial", map[string]any{"rate_limiter": limiter}))
}

// setState pauses or resumes the machine.
func (a api) setState(ctx context.Context, state string) error {
	_, err := a.PatchVM(operations.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return wrapRefusal("a change of state", err)
}

// snapshot writes a paused machine to stateFile and memoryFile.
func (a api) snapshot(ctx context.Context) error {
	files := &models.SnapshotCreateParams{SnapshotPath: new(stateFile), MemFilePath: new(memoryFile)}
	_, err := a.CreateSnapshot(operations.NewCreateSnapshotParamsWithContext(ctx).WithBody(files))
	return wrapRefusal("to take a snapshot", err)
}

// patchDrive changes the file or the throttle of a running machine's disk.
func (a api) patchDrive(ctx context.Context, change *models.PartialDrive) error {
	params := operations.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(*change.DriveID).WithBody(change)
	_, err := a.PatchGuestDriveByID(params)
	return err
}

// loadSnapshot resumes a machine from the file state, with its memory from a backend of the given kind.
func (a api) loadSnapshot(ctx context.Context, state, kind, backend string) error {
	return wrapRefusal("to load the snapshot", a.put(ctx, "/snapshot/load", map[string]any{
		"snapshot_path": state,
		"mem_backend":   map[string]string{"backend_type": kind, "backend_path": backend},
		"resume_vm":     true,
	}))
}

// restore resumes a machine from its snapshot. A memory file is mapped privately, so clones share the pages that they
// do not change. It then gives the disks this host's throttle, if the snapshot had another.
func (v *vm) restore(ctx context.Context, api api, resume *provider.Resume) (err error) {
	if resume.Image != nil {
		err = v.loadOnDemand(ctx, api, resume.Image)
	} else {
		err = api.loadSnapshot(ctx, stateFile, "File", memoryFile)
	}
	if err != nil || v.Throttle == v.host.throttle() {
		return err
	}
	v.Throttle = v.host.throttle()
	for _, drive := range v.drives() {
		err := api.patchDrive(ctx, &models.PartialDrive{DriveID: drive.DriveID, RateLimiter: drive.RateLimiter})
		if err != nil {
			return wrapRefusal("a disk's speed", err)
		}
	}
	return nil
}

// configure describes a new machine to the monitor, and boots the machine.
func (h *host) configure(ctx context.Context, api api, m *machine) error {
	size := &models.MachineConfiguration{VcpuCount: &m.VCPUs, MemSizeMib: &m.MemoryMiB}
	_, err := api.PutMachineConfiguration(operations.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(size))
	if err != nil {
		return wrapRefusal("the machine's size", err)
	}
	source := &models.BootSource{KernelImagePath: new(kernelFile), InitrdPath: initramfsFile, BootArgs: m.commandLine()}
	_, err = api.PutGuestBootSource(operations.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(source))
	if err != nil {
		return wrapRefusal("the kernel", err)
	}
	m.Throttle = h.throttle()
	for _, drive := range m.drives() {
		params := operations.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(*drive.DriveID).WithBody(drive)
		if _, err := api.PutGuestDriveByID(params); err != nil {
			return wrapRefusal("a disk", err)
		}
	}
	vsock := &models.Vsock{GuestCid: new(int64(guestCID)), UdsPath: new(vsockSocket)}
	_, err = api.PutGuestVsock(operations.NewPutGuestVsockParamsWithContext(ctx).WithBody(vsock))
	if err != nil {
		return wrapRefusal("the vsock device", err)
	}
	if err := api.addBalloon(ctx); err != nil {
		return err
	}
	if err := api.addRegion(ctx, m.RegionMiB); err != nil {
		return err
	}
	start := &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)}
	_, err = api.CreateSyncAction(operations.NewCreateSyncActionParamsWithContext(ctx).WithInfo(start))
	return wrapRefusal("to start the machine", err)
}

// wrapRefusal says what the monitor was asked for when it returned err. It returns nil if err is nil.
func wrapRefusal(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the monitor refused %s: %w", what, err)
}

// throttle returns the limits that the options put on each disk.
func (h *host) throttle() throttle {
	return throttle{BytesPerSecond: max(0, h.DiskBytesPerSecond), OpsPerSecond: max(0, h.DiskOpsPerSecond)}
}

// perSecond returns a rate limit of n a second. To the monitor, zero means no limit.
func perSecond(n int64) *models.TokenBucket {
	return &models.TokenBucket{Size: &n, RefillTime: new(time.Second.Milliseconds())}
}

// drives lists the machine's disks in the order that [bootconfig.Config] gives: changes, layers, and slots for mounts.
func (m *machine) drives() []*models.Drive {
	drive := func(file string, readOnly bool) *models.Drive {
		return &models.Drive{
			DriveID: &file, PathOnHost: &file, IsReadOnly: &readOnly, IsRootDevice: new(false),
			RateLimiter: &models.RateLimiter{
				Bandwidth: perSecond(m.Throttle.BytesPerSecond), Ops: perSecond(m.Throttle.OpsPerSecond),
			},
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

// slotID returns the monitor's name for the disk of mount n, which counts from 1.
func slotID(n int) string { return "mount" + strconv.Itoa(n) }

// dialAgent connects to the agent through the monitor's vsock socket, and waits for the guest to listen. The SDK's
// dialer cannot be cancelled while it waits for an answer, and that takes as long as the boot.
func dialAgent(ctx context.Context, socket string) (net.Conn, error) {
	return dialUntilDone(ctx, func() (net.Conn, error) { return handover.Dial(ctx, socket) })
}
