# shellcheck shell=bash
cat >main.py <<'PYTHON'
import asyncio, concurrent.futures, ctypes, getpass, grp, http.server, locale, mimetypes, mmap
import multiprocessing, multiprocessing.shared_memory, os, platform, pty, pwd, shutil, signal
import socket, sqlite3, ssl, subprocess, tempfile, threading, time, urllib.request, uuid, zoneinfo

import numpy


async def child():
    process = await asyncio.create_subprocess_exec("echo", "child", stdout=subprocess.PIPE)
    return await process.communicate()


if __name__ == "__main__":
    print(pwd.getpwuid(os.getuid()).pw_name == getpass.getuser(), bool(grp.getgrgid(os.getgid())))
    print(locale.setlocale(locale.LC_ALL, ""), time.tzname, zoneinfo.ZoneInfo("Europe/Rome"))
    print(len(ssl.create_default_context().get_ca_certs()), mimetypes.guess_type("a.odt"))
    print(platform.freedesktop_os_release()["ID"], socket.getservbyname("ssh"), uuid.uuid1().version)
    print(list(concurrent.futures.ThreadPoolExecutor(16).map(abs, range(-3, 0))))
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
    multiprocessing.shared_memory.SharedMemory(create=True, size=4096).unlink()
    print(asyncio.run(child()), os.isatty(pty.openpty()[1]), signal.getsignal(signal.SIGTERM))
    server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(urllib.request.urlopen(f"http://localhost:{server.server_port}/main.py").status)
    with tempfile.TemporaryDirectory() as folder:
        print(mmap.mmap(os.open(shutil.copy2("main.py", folder), os.O_RDWR), 0)[:6])
    print(sqlite3.connect("db").execute("pragma journal_mode=wal").fetchall(), ctypes.CDLL(None).abs(-1))
    matrix = numpy.random.default_rng(1).random((200, 200))
    print(numpy.allclose(matrix @ numpy.linalg.inv(matrix), numpy.eye(200)), round(matrix.sum(), 3))
PYTHON
/usr/bin/python3 main.py
