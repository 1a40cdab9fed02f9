package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/pager"
	"github.com/sandbox/sandbox/provider"
)

// This file has how a machine resumes from memory that is still sealed, through package pager.

const (
	// pagerSocket and lazyStateFile are in the jail only while the monitor loads the snapshot.
	pagerSocket   = "pages.sock"
	lazyStateFile = "machine"
	// maxStateSize is more than a monitor will load.
	maxStateSize = 16 << 20

	userfaultDevice = "/dev/userfaultfd"
	userfaultSysctl = "/proc/sys/vm/unprivileged_userfaultfd"
	userfaultRemedy = "use Linux 6.1 or later and, without the jailer, give this user access to " + userfaultDevice
)

// checkUserfault says why this machine's monitor could not make a userfaultfd. The monitor uses the device if there is
// one, and otherwise the system call.
func (v *vm) checkUserfault() error {
	device := v.inJail(userfaultDevice)
	if v.host.WithoutJailer {
		device = userfaultDevice
	}
	err := pager.TryDevice(device)
	if err == nil {
		return nil
	}
	isAllowed, _ := os.ReadFile(userfaultSysctl) // without the file there is no system call
	if errors.Is(err, fs.ErrNotExist) && strings.TrimSpace(string(isAllowed)) == "1" {
		return nil
	}
	return fmt.Errorf("the monitor cannot use %s (%w), so all memory is decrypted before a resume",
		userfaultDevice, errors.Unwrap(err))
}

// loadOnDemand has the monitor resume from image, and sets v.pager. The monitor has read nothing from a guest so far,
// so its jail can still be trusted while the files are made.
func (v *vm) loadOnDemand(ctx context.Context, api api, image provider.MemoryImage) error {
	pages, err := image.Open(path.Base(memoryFile))
	if err != nil {
		return err
	}
	if pages.Size() != v.imageSize() { // the monitor that wrote it may have been taken over
		return fmt.Errorf("the saved memory has %d bytes, and its machine %d", pages.Size(), v.imageSize())
	}
	defer os.Remove(v.inJail(lazyStateFile))
	if err := v.writeState(image); err != nil {
		return err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: v.inJail(pagerSocket), Net: "unix"})
	if err != nil {
		return err
	}
	if err := v.giveToMonitor(pagerSocket); err != nil {
		listener.Close()
		return err
	}
	v.pager = pager.Start(listener, pages, image.Close)
	go func() {
		<-v.pager.Stopped()
		if v.pager.Err() != nil {
			v.supervisor.Kill()
		}
	}()
	return api.loadSnapshot(ctx, lazyStateFile, "Uffd", pagerSocket)
}

// writeState decrypts the state of the processors and devices into the jail, which is in memory.
func (v *vm) writeState(image provider.MemoryImage) error {
	state, err := image.Open(path.Base(stateFile))
	if err != nil {
		return err
	}
	text, err := io.ReadAll(io.LimitReader(state, maxStateSize))
	if err != nil {
		return err
	}
	if err := os.WriteFile(v.inJail(lazyStateFile), text, 0o600); err != nil {
		return err
	}
	return v.giveToMonitor(lazyStateFile)
}

// giveToMonitor makes the monitor's user the owner of a file in the jail.
func (v *vm) giveToMonitor(name string) error {
	if v.host.WithoutJailer {
		return nil
	}
	return os.Lchown(v.inJail(name), v.plan.FirstID, v.plan.FirstID)
}

// fillMemory starts loading the pages that the guest has not asked for, now that the agent has answered. If that fails
// the agent loses its host, at which it writes out the guest's files and ends the machine.
func (v *vm) fillMemory() {
	if v.pager == nil {
		return
	}
	v.pager.Fill((v.MemoryMiB + v.OpenedMiB) << 20)
	go func() {
		<-v.pager.Done()
		if v.pager.Err() != nil {
			v.channel.Close()
		}
	}()
}

// stopPager is called once the monitor has ended. It returns why the guest did not get all of its memory, unless
// that is only because it has ended.
func (v *vm) stopPager() error {
	if v.pager == nil {
		return nil
	}
	v.pager.Close()
	if err := v.pager.Err(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// AwaitMemory implements [provider.MemoryStreamer].
func (v *vm) AwaitMemory(ctx context.Context) error {
	if v.pager == nil {
		return nil
	}
	select {
	case <-v.pager.Done():
		return v.pager.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// StreamsMemory implements [provider.MemoryStreamer]. A monitor writes memory only to a file that it can seek in.
func (*vm) StreamsMemory() bool { return false }

// StreamCheckpoint implements [provider.MemoryStreamer].
func (*vm) StreamCheckpoint(context.Context, provider.CreateFunc) (provider.Checkpoint, error) {
	return provider.Checkpoint{}, errors.ErrUnsupported
}
