package main

import (
	"bytes"
	"fmt"

	"golang.org/x/sys/unix"
)

// watch prints a line for each change to the given directories and files.
func watch(args []string) error {
	fd, err := unix.InotifyInit()
	if err != nil {
		return err
	}
	for _, path := range args {
		if _, err := unix.InotifyAddWatch(fd, path, unix.IN_CLOSE_WRITE); err != nil {
			return err
		}
	}
	fmt.Println("start")
	for {
		event := make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1)
		n, err := unix.Read(fd, event)
		if err == unix.EINTR {
			continue
		}
		if err != nil {
			return err
		}
		fmt.Printf("changed %q\n", bytes.TrimRight(event[unix.SizeofInotifyEvent:n], "\x00"))
	}
}
