package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func init() {
	maps.Copy(commands, map[string]func([]string) error{
		"size": size, "ping": ping, "lookup": lookup, "lock": lock, "notice": notice, "chmod": chmod,
		"listen":     func(a []string) error { return closeIfOpen(net.Listen(a[0], a[1])) },
		"connect":    func(a []string) error { return closeIfOpen(net.Dial("unix", a[0])) },
		"serve-unix": serveUnix, "type-ahead": typeAhead, "follow-links": followLinks, "linger": linger,
	})
}

func closeIfOpen[T io.Closer](opened T, err error) error {
	if err != nil {
		return err
	}
	return opened.Close()
}

// size prints the bytes that a filesystem can hold.
func size(args []string) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(args[0], &stat); err != nil {
		return err
	}
	return printLine(int64(stat.Blocks) * stat.Bsize)
}

// ping opens the socket that ping(8) uses without privileges.
func ping([]string) error {
	_, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, unix.IPPROTO_ICMP)
	return err
}

// lookup prints a name's records of the type A, SRV or TXT.
func lookup(args []string) error {
	switch name := args[1]; args[0] {
	case "SRV":
		_, services, err := net.LookupSRV("", "", name)
		for _, service := range services {
			fmt.Println(service.Target, service.Port)
		}
		return err
	case "TXT":
		texts, err := net.LookupTXT(name)
		return printResult(strings.Join(texts, "\n"), err)
	default:
		addresses, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip4", name)
		if err != nil {
			return err
		}
		return printLine(addresses[0].Unmap())
	}
}

// lock locks a byte of a file, as SQLite does. With a second argument it maps the file too, and keeps the lock.
func lock(args []string) error {
	fd, err := unix.Open(args[0], unix.O_RDWR, 0)
	if err != nil {
		return err
	}
	err = unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Start: 128, Len: 1})
	if err != nil || len(args) == 1 {
		return err
	}
	if _, err := unix.Mmap(fd, 0, 1, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return err
	}
	fmt.Println("start")
	return cat(nil)
}

// notice watches paths, and prints the name in each event that is about a change.
func notice(args []string) error {
	fd, err := unix.InotifyInit()
	if err != nil {
		return err
	}
	const changes = unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE
	for _, path := range args {
		if _, err := unix.InotifyAddWatch(fd, path, changes); err != nil {
			return err
		}
	}
	fmt.Println("start")
	events := os.NewFile(uintptr(fd), "inotify")
	for {
		batch := make([]byte, 4096)
		n, err := events.Read(batch)
		if err != nil {
			return err
		}
		fmt.Printf("changed %q\n", bytes.ReplaceAll(batch[:n], []byte{0}, nil))
	}
}

// chmod sets a mode, given in octal, in the way that its third argument names.
func chmod(args []string) error {
	mode, err := strconv.ParseUint(args[0], 8, 32)
	if err != nil {
		return err
	}
	if args[2] == "path" {
		return unix.Chmod(args[1], uint32(mode))
	}
	fd, err := unix.Open(args[1], unix.O_RDONLY, 0)
	if err != nil {
		return err
	}
	if args[2] == "proc" {
		return unix.Chmod(fmt.Sprint("/proc/self/fd/", fd), uint32(mode))
	}
	return unix.Fchmod(fd, uint32(mode))
}

// serveUnix listens on a Unix socket until it is killed.
func serveUnix(args []string) error {
	listener, err := net.Listen("unix", args[0])
	if err != nil {
		return err
	}
	defer listener.Close()
	return hang([]string{"sleep"})
}

// followLinks asks for news of the network's interfaces, as browsers do, and never reads it.
func followLinks([]string) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	_ = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK}) // gVisor may have no news
	return hang([]string{"sleep"})
}

// linger keeps a socket that is connected to an address, as a browser does. A datagram socket is not reset meanwhile.
func linger(args []string) error {
	for _, network := range []string{"tcp", "udp"} {
		conn, err := net.Dial(network, args[0])
		if err != nil {
			return err
		}
		defer conn.Close()
	}
	return hang([]string{"sleep"})
}

// typeAhead runs a program on a terminal of its own, as tmux does, types a line and then Ctrl-C, and prints the
// outcome.
func typeAhead([]string) error {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	number, numberErr := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	unlockErr := unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0)
	terminal, openErr := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	if err := errors.Join(numberErr, unlockErr, openErr); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	sleep := exec.CommandContext(ctx, "sleep", "1000")
	sleep.Stdin = terminal
	sleep.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	if err := sleep.Start(); err != nil {
		return err
	}
	if _, err := master.WriteString("ahead\n\x03"); err != nil {
		return err
	}
	return printLine(sleep.Wait())
}
