//go:build linux

package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DropInterfaceNews empties the queues in which a frozen guest's programs get news of network interfaces. CRIU cannot
// dump such a queue, and the removal of the gateway's interface has just filled each. The programs get fresh news when
// the interface comes back.
func (p *Process) DropInterfaceNews(ctx context.Context) error {
	return p.call(ctx, request{DropInterfaceNews: true}, nil)
}

// dropInterfaceNews answers the request of [Process.DropInterfaceNews].
func dropInterfaceNews(ctx context.Context) error {
	pid, err := guestPID()
	if err != nil {
		return err
	}
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/netlink", pid))
	if err != nil {
		return err
	}
	waiting := socketsWithNews(string(table))
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, process := range processes {
		if len(waiting) == 0 || ctx.Err() != nil {
			break
		}
		descriptors, _ := os.ReadDir(process + "/fd") // a zombie has none
		for _, descriptor := range descriptors {
			link, _ := os.Readlink(process + "/fd/" + descriptor.Name()) // as above
			if !waiting[link] {
				continue
			}
			delete(waiting, link)
			if err := dropNews(filepath.Base(process), descriptor.Name()); err != nil {
				return fmt.Errorf("empty a netlink socket: %w", err)
			}
		}
	}
	return ctx.Err()
}

// socketsWithNews takes the text of /proc/net/netlink. It returns the routing sockets that have joined a group and have
// something to read, as the links in /proc/PID/fd name them.
func socketsWithNews(table string) map[string]bool {
	const protocol, groups, queued, inode = 1, 3, 4, 9
	sockets := map[string]bool{}
	for line := range strings.Lines(table) {
		fields := strings.Fields(line)
		if len(fields) > inode && fields[protocol] == "0" && fields[groups] != "00000000" && fields[queued] != "0" {
			sockets["socket:["+fields[inode]+"]"] = true
		}
	}
	return sockets
}

// dropNews reads the broadcasts that wait in one descriptor of a process. It stops at an answer to a request, which the
// program waits for.
func dropNews(pidText, fdText string) error {
	pid, _ := strconv.Atoi(pidText) // both are names from /proc
	theirFD, _ := strconv.Atoi(fdText)
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return err
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, theirFD, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	const mostMessages = 1 << 12
	for range mostMessages {
		_, from, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_DONTWAIT|unix.MSG_PEEK)
		if errors.Is(err, unix.ENOBUFS) {
			continue // the queue had overflowed
		}
		if sender, ok := from.(*unix.SockaddrNetlink); err != nil || !ok || sender.Groups == 0 {
			return nil // EAGAIN means that the queue is empty, and CRIU reports any that is not
		}
		_, _, _ = unix.Recvfrom(fd, make([]byte, 1), unix.MSG_DONTWAIT) // the next round sees a failure
	}
	return nil
}
