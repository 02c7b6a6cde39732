# shellcheck shell=bash
cat >Main.java <<'JAVA'
import java.net.*;
import java.security.*;
import javax.net.ssl.*;

public class Main {
    public static void main(String[] arguments) throws Exception {
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init((KeyStore) null);
        System.out.println(((X509TrustManager) trust.getTrustManagers()[0]).getAcceptedIssuers().length);
        System.out.println(javax.crypto.Cipher.getMaxAllowedKeyLength("AES") + " " + new SecureRandom().getAlgorithm());
        System.out.println(java.time.ZoneId.systemDefault() + " " + java.nio.charset.Charset.defaultCharset());
        System.out.println(System.getProperty("user.name").equals("?") + " " + (InetAddress.getLocalHost() != null));
        System.out.println(java.util.stream.IntStream.range(0, 1000).parallel().sum());
        System.out.println(java.util.logging.Logger.getLogger("").getHandlers().length);
        System.out.println(new ProcessBuilder("true").start().waitFor());
        try (var server = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
            new Socket("localhost", server.getLocalPort()).getOutputStream().write(42);
            System.out.println(server.accept().getInputStream().read());
        }
    }
}
JAVA
javac Main.java
java Main
